"""Playing outside training: scores, data and videos."""
