"""The CPU family for formulas. Each nest is one parallel loop."""
