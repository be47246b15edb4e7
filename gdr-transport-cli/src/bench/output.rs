//! Rows, and the formats that they are printed in.

use std::io::{self, Write};
use std::time::Duration;

use clap::ValueEnum;
use gdr_transport::Link;
use serde::Serialize;

use super::measure::Figures;
use super::plan::{Allocator, Place, Size};
use super::route::Name;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// The result for one size. Scripts rely on these names and this order, so new fields go at the end.
#[derive(Debug, Serialize)]
pub struct Row {
    bytes: usize,
    first_us: f64,
    latency_us: f64,
    busy_us: f64,
    window_gbps: f64,
    mean_us: f64,
    p99_us: f64,
    path: Name,
    link: &'static str,
    method: Name,
    reason: Option<Name>,
    window_path: Name,
    copy_gbps: Option<f64>,
    src_memory: Place,
    src_allocator: String,
    dst_memory: Place,
    dst_allocator: String,
}

impl Row {
    pub fn new(size: Size, figures: Figures, link: Link, [source, destination]: [Allocator; 2]) -> Self {
        let one_way_us = |round_trip: Duration| round_trip.as_nanos() as f64 / 2000.0;
        let gbps = |time: Duration| {
            let rate = (size.bytes() * size.window()) as f64 / time.as_nanos().max(1) as f64;
            (rate * 1e9).round() / 1e9
        };
        Self {
            bytes: size.bytes(),
            first_us: one_way_us(figures.first),
            latency_us: one_way_us(figures.idle.median()),
            busy_us: one_way_us(figures.busy.median()),
            window_gbps: gbps(figures.window.median()),
            mean_us: one_way_us(figures.idle.mean()),
            p99_us: one_way_us(figures.idle.p99()),
            path: figures.route.path,
            link: link.name(),
            method: figures.route.method,
            reason: figures.route.reason,
            window_path: figures.window_route.path,
            copy_gbps: figures.copy.map(|copy| gbps(copy.median())),
            src_memory: source.place(),
            src_allocator: source.to_string(),
            dst_memory: destination.place(),
            dst_allocator: destination.to_string(),
        }
    }

    /// Writes one line, after the header if the row is the `first`.
    pub fn write(&self, format: Format, first: bool, mut out: impl Write) -> io::Result<()> {
        let mut text = Vec::new();
        match format {
            Format::Table => self.write_table(first, &mut text)?,
            Format::Json => writeln!(text, "{}", serde_json::to_string(self)?)?,
            Format::Csv => csv::WriterBuilder::new().has_headers(first).from_writer(&mut text).serialize(self)?,
        }
        out.write_all(&text)?;
        out.flush()
    }

    fn write_table(&self, first: bool, out: &mut impl Write) -> io::Result<()> {
        let mut figures = vec![
            ("bytes", self.bytes.to_string()),
            ("first_us", format!("{:.1}", self.first_us)),
            ("latency_us", format!("{:.2}", self.latency_us)),
            ("mean_us", format!("{:.2}", self.mean_us)),
            ("p99_us", format!("{:.2}", self.p99_us)),
            ("busy_us", format!("{:.2}", self.busy_us)),
            ("window_GB/s", format!("{:.4}", self.window_gbps)),
        ];
        figures.extend(self.copy_gbps.map(|rate| ("copy_GB/s", format!("{rate:.4}"))));

        let mut line = |is_header: bool, [link, path, method]: [&str; 3]| {
            for (title, value) in &figures {
                write!(out, "{:>1$} ", if is_header { title } else { value.as_str() }, title.len().max(9))?;
            }
            writeln!(out, " {link:<4} {path:<8} {method}")
        };
        if first {
            line(true, ["link", "path", "method"])?;
        }
        let mut method = self.method.as_str().to_owned();
        if let Some(reason) = &self.reason {
            method += &format!(" ({})", reason.as_str());
        }
        if self.window_path != self.path {
            method += &format!(", window by {}", self.window_path.as_str());
        }
        line(false, [self.link, self.path.as_str(), &method])
    }
}

#[cfg(test)]
mod tests {
    use super::super::plan::DeviceAllocator;
    use super::super::route::Route;
    use super::super::samples::Samples;
    use super::*;

    fn printed(format: Format, first: bool) -> String {
        let samples = |times: &[u64]| Samples::new(times.iter().copied().map(Duration::from_micros).collect());
        let figures = Figures {
            first: Duration::from_micros(101),
            idle: samples(&[20, 22, 60]),
            busy: samples(&[30]),
            window: samples(&[128]),
            copy: Some(samples(&[8])),
            route: Route { path: "staged".into(), method: "eager".into(), reason: Some("shared-gpu".into()) },
            window_route: Route { path: "cuda-ipc".into(), method: "direct".into(), reason: None },
        };
        let allocators = [DeviceAllocator::CuMemAlloc, DeviceAllocator::Pool].map(Allocator::Device);
        let mut text = Vec::new();
        let row = Row::new(Size::try_from(4096).unwrap(), figures, Link::Shm, allocators);
        row.write(format, first, &mut text).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn csv_has_one_way_times_and_decimal_gigabytes() {
        let header = "bytes,first_us,latency_us,busy_us,window_gbps,mean_us,p99_us,path,link,method,reason,\
                      window_path,copy_gbps,src_memory,src_allocator,dst_memory,dst_allocator\n";
        let row = "4096,50.5,11.0,15.0,2.048,17.0,30.0,staged,shm,eager,shared-gpu,cuda-ipc,32.768,\
                   device,cuMemAlloc,device,pool\n";
        assert_eq!(printed(Format::Csv, true), format!("{header}{row}"));
        assert_eq!(printed(Format::Csv, false), row);
    }

    #[test]
    fn the_table_lines_up_and_shows_a_window_on_another_path() {
        let table = printed(Format::Table, true);
        let (header, row) = table.split_once('\n').unwrap();
        assert_eq!(header.find("link"), row.find("shm"));
        assert!(row.ends_with("staged   eager (shared-gpu), window by cuda-ipc\n"), "{row}");
    }
}
