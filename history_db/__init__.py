"""The history store: tables and queries, one file for each noun. Private; only the stored format is promised."""
