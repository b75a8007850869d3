"""Collectives that send fewer bits, and the account of what a program sends."""
