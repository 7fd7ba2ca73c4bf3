"""What each operator does to layouts: the rule form, its solver, and one file per family of operators."""
