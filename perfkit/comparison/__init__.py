"""`perfkit compare`: runs side by side, and the regression gate."""
