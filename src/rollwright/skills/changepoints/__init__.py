"""Cutting tracks into stretches of simple motion, with CHAMP."""
