"""Fits predictors on labels. Most of it imports NumPy, so other packages import it lazily."""
