"""How good a reading is on evaluation data."""
