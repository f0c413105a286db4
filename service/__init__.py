"""The REST service, its workers and the command line. Private; only the routes, commands and settings are promised."""
