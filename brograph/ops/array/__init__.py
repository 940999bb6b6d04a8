"""The ops of the Array API standard, and their kin."""
