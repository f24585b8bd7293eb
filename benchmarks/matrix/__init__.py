"""Each real engine against each leak: bare, behind the gateway, with the guard, and with both."""
