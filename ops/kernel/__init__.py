"""What a kernel description is made of: views, scalar formulas and launches."""
