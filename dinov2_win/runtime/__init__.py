"""The platform layer: the only code that asks which system it is on, or names a transport."""
