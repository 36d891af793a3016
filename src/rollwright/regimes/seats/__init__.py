"""One player's place in a joint environment, with the other player as part of the world."""
