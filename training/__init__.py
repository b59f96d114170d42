"""The recipe of the bundled demonstration model. Start at train.py."""
