//! The generator, as a program, against servers that answer as each test tells them to.
//! No test asserts speed.

mod answers;
mod connections;
mod load;
mod support;
