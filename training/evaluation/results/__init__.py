"""What evaluation stores, and the intervals, conclusion and gates that follow from it."""
