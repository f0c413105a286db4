"""The pieces that operators share: their base class, types of field, test inputs and checking."""
