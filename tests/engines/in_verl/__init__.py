"""These tests run in the environment that install-verl makes, where verl finds sapwood as a user's verl would."""
