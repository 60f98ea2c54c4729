"""Why a comparison failed: patterns in the two tensors, and known mistakes that reproduce it."""
