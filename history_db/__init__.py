"""The history store's tables and queries. The package is private: only the stored format is promised."""
