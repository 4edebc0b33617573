"""Shared data types and mechanisms. This package imports no other part of shardmill."""
