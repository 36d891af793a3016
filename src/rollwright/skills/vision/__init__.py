"""From frames to the positions of objects, without labels."""
