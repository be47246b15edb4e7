//! Not part of the model.
