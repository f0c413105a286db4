"""The web application: its routes, its dashboard, and the middleware that checks each request first."""
