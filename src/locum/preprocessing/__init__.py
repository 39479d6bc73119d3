"""The fingerprint of a cohort, the plan that follows from it, and the cropping, resampling and normalisation."""
