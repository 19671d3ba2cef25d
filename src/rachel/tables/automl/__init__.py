"""From a table to a tested model: split, encode, tune, score, predict."""
