"""The stored winners and their libraries."""
