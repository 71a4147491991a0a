"""sapwood as verl's training engine. verl loads `plugin`, and every file here needs verl."""
