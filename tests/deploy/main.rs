//! The chart, the Kubernetes policy source and the monitoring files, against the real programs.

mod api_server;
mod chart;
mod programs;

mod install;
mod rendering;
mod values;
