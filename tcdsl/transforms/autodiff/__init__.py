"""Differentiation, from one def to another."""
