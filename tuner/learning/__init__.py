"""What the search learns from past trials: features, the cost model and the starter history."""
