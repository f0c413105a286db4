"""The REST routes, with one file for each kind of resource."""
