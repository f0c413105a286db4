"""Jobs, their trials, and the models that start them."""
