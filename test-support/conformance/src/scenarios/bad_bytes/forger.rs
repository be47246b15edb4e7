//! Turns a true peer's frames into seeded lies: wrong fields, wrong lengths, and true frames at the wrong time.

use std::fmt;

use fastrand::Rng;

/// The fields of each kind of frame, by its number: a message's `i`d, a `n`umber, a `b`yte, a `r`oute, an optional
/// `g`PU, an optional `c`ause, and a `w`hole number of 16 bits.
const LAYOUTS: [&str; 37] = [
    "nnbc",
    "n",
    "innngbbbbnn",
    "i",
    "inrgb",
    "ib",
    "i",
    "i",
    "innn",
    "nn",
    "i",
    "ibb",
    "ibr",
    "wnnbnww",
    "nbng",
    "n",
    "bg",
    "gc",
    "",
    "n",
    "ir",
    "i",
    "",
    "nwb",
    "inn",
    "in",
    "i",
    "ibc",
    "in",
    "i",
    "inn",
    "i",
    "i",
    "n",
    "wnnbnnbnnn",
    "w",
    "wbb",
];
const EAGER: u8 = 0;
const ANNOUNCE: u8 = 2;
const ACCEPT: u8 = 4;
const CLOSED: u8 = 12;
/// Its last field is an address in the liar, which the other side writes to.
const HELP: u8 = 24;
const ACCESS_LAYOUT: u8 = 33;
const ACCESS: u8 = 34;
const REPLY: u8 = 35;
const SERVED: u8 = 36;
/// In a script, for frames of every kind.
const ANY: u8 = u8::MAX;
const EDGES: [u64; 10] = [0, 1, 8, 4096, 1 << 17, u32::MAX as u64, 1 << 32, i64::MAX as u64, u64::MAX - 7, u64::MAX];

#[derive(Clone, Default)]
pub struct Record {
    pub header: Vec<u8>,
    pub payload: Vec<u8>,
    /// What the link says the payload's length is, if that is a lie.
    pub claimed_len: Option<u32>,
    /// On `shm`: the payload says where in the staging memory the bytes are.
    pub indirect: bool,
}

impl Record {
    pub fn len(&self) -> u32 {
        self.claimed_len.unwrap_or(self.payload.len() as u32)
    }

    /// With these bytes in its header, which grows if it has to.
    fn with(mut self, at: usize, bytes: &[u8]) -> Self {
        self.header.splice(at..self.header.len().min(at + bytes.len()), bytes.iter().copied());
        self
    }
}

/// A lie about every frame of one kind, and the complaint that the first must bring.
#[derive(Clone, Copy)]
pub struct Script {
    kind: u8,
    lie: fn(Record) -> Vec<Record>,
    pub complaint: &'static str,
}

pub const SCRIPTS: [Script; 9] = [
    Script { kind: ANNOUNCE, lie: |it| vec![it.clone().with(9, &[99]), it], complaint: "announced twice" },
    Script { kind: ANNOUNCE, lie: |it| vec![it.with(32, &[0x80])], complaint: "a length is too large" },
    Script {
        kind: ANNOUNCE,
        lie: |it| vec![it.with(33, &[1, 9, 0, 0, 0, 0, 0])],
        complaint: "had not been introduced",
    },
    Script { kind: ANNOUNCE, lie: |it| vec![it.with(0, &[1, 0, 0, 0, 0, 1, 0, 0, 0])], complaint: "more credit" },
    Script { kind: ANNOUNCE, lie: |it| vec![it.with(0, &[17, 0, 0])], complaint: "to no ping" },
    Script { kind: ACCEPT, lie: |it| vec![it.with(11, &[9])], complaint: "accepted in a way" },
    // A pull, under the name of the path `staged`.
    Script { kind: ACCEPT, lie: |it| vec![it.with(17, &[2, 2])], complaint: "accepted in a way" },
    Script { kind: CLOSED, lie: |it| vec![it.with(8, &[1])], complaint: "a message that is not open" },
    Script {
        kind: CLOSED,
        lie: |it| vec![Record { claimed_len: Some(1 << 20), ..it }],
        complaint: "broke the protocol",
    },
];

/// For a peer that gets and puts, with and without layouts, and serves the same.
pub const ACCESS_SCRIPTS: [Script; 7] = [
    Script { kind: ACCESS_LAYOUT, lie: |it| vec![it.with(1, &[8])], complaint: "has a gap" },
    Script { kind: ACCESS_LAYOUT, lie: |_| vec![], complaint: "a layout is malformed" },
    // The length of one that has a layout, and then whether it is a put.
    Script {
        kind: ACCESS,
        lie: |it| vec![if it.header[53] > 0 { it.with(28, &[1, 0, 0]) } else { it }],
        complaint: "does not fit its layout",
    },
    Script { kind: ACCESS, lie: |it| vec![it.with(19, &[1])], complaint: "get or put is missing" },
    Script { kind: REPLY, lie: |it| vec![it.with(1, &[99])], complaint: "to no get or put" },
    Script { kind: REPLY, lie: |it| vec![it.with(0, &[SERVED]).with(3, &[0])], complaint: "served with no message" },
    Script { kind: SERVED, lie: |it| vec![it.with(1, &[99])], complaint: "to no get or put" },
];

/// Answers no get or put, and in place of a short message, closes the first message that the other side has opened.
pub const EARLY_CLOSE: Script = Script {
    kind: ANY,
    lie: |it| match it.header[0] {
        SERVED => vec![],
        EAGER => {
            vec![Record { header: [&[CLOSED], &(1u64 << 17).to_le_bytes()[..], &[3]].concat(), ..Record::default() }]
        }
        _ => vec![it],
    },
    complaint: "closed before it was announced",
};

#[derive(Clone, Copy)]
pub enum Plot {
    Honest,
    Scripted(Script),
    Seeded(u64),
}

impl fmt::Display for Plot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Honest => write!(f, "no lie"),
            Self::Scripted(script) => write!(f, "a lie that is to bring {:?}", script.complaint),
            Self::Seeded(seed) => write!(f, "the lies of seed {seed}"),
        }
    }
}

pub struct Forger {
    plot: Plot,
    pub has_lied: bool,
    pub random: Rng,
    /// It lies about one frame in so many. With 0 it never does.
    rarity: u32,
    /// The true frames so far, with their payloads cut short.
    seen: Vec<Record>,
    /// The lengths of the messages.
    lengths: &'static [usize],
}

impl Forger {
    pub fn new(plot: Plot, lengths: &'static [usize]) -> Self {
        let seed = if let Plot::Seeded(seed) = plot { Some(seed) } else { None };
        let mut random = Rng::with_seed(seed.unwrap_or(0));
        Self { plot, has_lied: false, rarity: seed.map_or(0, |_| random.u32(2..10)), random, seen: Vec::new(), lengths }
    }

    pub fn feels_like_lying(&mut self) -> bool {
        self.rarity > 0 && self.random.u32(..self.rarity) == 0
    }

    /// What to send in place of `record`.
    pub fn forge(&mut self, record: Record) -> Vec<Record> {
        if let Plot::Scripted(script) = self.plot
            && [record.header[0], ANY].contains(&script.kind)
        {
            self.has_lied = true;
            return (script.lie)(record);
        }
        self.seen.push(Record { payload: record.payload[..record.payload.len().min(256)].into(), ..record.clone() });
        if !self.feels_like_lying() {
            return vec![record];
        }
        let (mut altered, earlier) = (record.clone(), self.random.choice(&self.seen).unwrap().clone());
        let mut lies = match self.random.u8(..16) {
            0 => vec![],
            1 => vec![record.clone(), record],
            2 => vec![earlier, record],
            3..6 => vec![self.make_up(), record],
            6..8 => vec![record, self.make_up()],
            8..10 => {
                self.alter(&mut altered);
                vec![record, altered]
            }
            _ => {
                self.alter(&mut altered);
                vec![altered]
            }
        };
        // Or the liar's own memory would be written wherever a lie points.
        let is_true_help = |lie: &Record| self.seen.iter().any(|it| it.header == lie.header);
        for lie in lies.iter_mut().filter(|lie| lie.header.len() > 17 && lie.header[0] == HELP) {
            if !is_true_help(lie) {
                lie.header.splice(17.., 8u64.to_le_bytes());
            }
        }
        lies
    }

    /// One that is near `truth`, or near a limit.
    pub fn number(&mut self, truth: u64) -> u64 {
        match self.random.u8(..5) {
            0 => self.random.choice(EDGES).unwrap(),
            1 => *self.random.choice(self.lengths).unwrap() as u64,
            2 => self.random.u64(..8),
            3 => truth ^ 1 << self.random.u32(..64),
            _ => truth.wrapping_add_signed(self.random.choice([-4096, -8, -1, 1, 8, 4096]).unwrap()),
        }
    }

    fn alter(&mut self, record: &mut Record) {
        let (header_len, payload_len) = (record.header.len(), record.payload.len());
        match self.random.u8(..12) {
            0..3 => record.header[self.random.usize(..header_len)] = self.random.u8(..8),
            3..5 => {
                let at = 1 + 8 * self.random.usize(..4);
                self.alter_number(&mut record.header, at);
            }
            5 => {
                let at = header_len.saturating_sub(self.random.choice([8, 16]).unwrap());
                self.alter_number(&mut record.header, at.max(1));
            }
            6..9 => {
                let at = 4 * self.random.usize(..=payload_len.min(48) / 4);
                self.alter_number(&mut record.payload, at);
            }
            9 => record.payload.resize(self.number(payload_len as u64) as usize % (2 * payload_len + 64), 1),
            10 => record.claimed_len = Some(self.number(payload_len as u64) as u32),
            _ if self.random.bool() => record.indirect ^= true,
            _ => record.header.truncate(self.random.usize(..header_len)),
        }
    }

    /// As much of it as lies within `bytes`.
    fn alter_number(&mut self, bytes: &mut [u8], at: usize) {
        let (mut truth, field) = ([0; 8], bytes.get_mut(at..).unwrap_or_default());
        let len = field.len().min(8);
        truth[..len].copy_from_slice(&field[..len]);
        field[..len].copy_from_slice(&self.number(u64::from_le_bytes(truth)).to_le_bytes()[..len]);
    }

    /// A frame that is well formed, and most likely about a message that is open.
    fn make_up(&mut self) -> Record {
        let kind = self.random.usize(..LAYOUTS.len());
        let mut header = vec![kind as u8];
        for field in LAYOUTS[kind].chars() {
            let random = &mut self.random;
            match field {
                'i' => {
                    // A serial number above a slot. Both sides count alike, and the first few share no slot.
                    let nth = random.u64(..self.lengths.len() as u64);
                    header.extend(((nth + 1) << 17 | nth).to_le_bytes());
                }
                'b' => header.push(random.u8(..3)),
                'w' => header.extend([random.u8(..2), 0]),
                'r' => header.extend([random.u8(..4), random.u8(..7), 0]),
                'g' if random.bool() => header.extend([1, random.u8(..4) / 3, 0]),
                'c' if random.bool() => header.extend([1, random.u8(..22)]),
                'g' | 'c' => header.push(0),
                _ => header.extend(self.number(1).to_le_bytes()),
            }
        }
        let earlier = self.random.choice(&self.seen).unwrap().clone();
        Record { header, ..if self.random.bool() { earlier } else { Record::default() } }
    }
}
