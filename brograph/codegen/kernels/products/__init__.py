"""Matrix products, and the routines that attention shares with them."""
