"""Answers in float64, and checks against them. They share no code with kernels or routes."""
