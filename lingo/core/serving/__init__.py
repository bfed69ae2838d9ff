"""Gets a trained model out: predictions for files, exports, and the Predictor."""
