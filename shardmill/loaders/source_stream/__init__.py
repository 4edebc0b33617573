"""`shardmill.stream`: a recipe's samples straight from the source files."""
