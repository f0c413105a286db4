"""Studies and their trials. Their timings are the callers' word, and are kept apart from the service's own."""
