"""Which layer cost the accuracy? A simulated model measured against its float form."""
