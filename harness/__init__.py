"""Measure and estimate the speed and peak VRAM of LLM fine-tuning jobs."""
