//! The table of named jobs, with a switch that only keeps the jobs and events that it is given.

mod departures;
mod forming;
mod hostile;
mod moving;
mod rig;
