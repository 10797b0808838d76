mod bench;
mod closing;
mod opening;
mod refusals;
