"""Tables and figures, whatever they show."""
