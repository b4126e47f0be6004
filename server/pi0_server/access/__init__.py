"""Who may connect: tokens and TLS."""
