"""Index notation, in which formulas and epilogue steps are written: its expressions, its parser and its reference."""
