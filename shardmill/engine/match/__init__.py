"""Match: lists the input files and divides them into scan tasks."""
