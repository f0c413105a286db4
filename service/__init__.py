"""The REST service, its workers and the commands. Only the routes, commands and settings are public."""
