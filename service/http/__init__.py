"""The web application: its routes, its dashboard, and the checks that stand before them."""
