//! JSON schemas that are large, deep or shared by many choices.
