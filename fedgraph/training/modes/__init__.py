"""How an exchange changes training. A module here that is named after one defines `MODE`."""
