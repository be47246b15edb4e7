//! Listening, connecting and addresses.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::thread;

use gdr_transport::{Address, Context, Endpoint, ErrorKind, Link};
use gpu_kit::pattern;
use rustix::net::{self, AddressFamily, SocketType};

use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(connect_and_send_need_not_wait_for_accept),
        Scenario::new(connect_retries_until_the_listener_appears),
        Scenario::new(connect_and_accept_time_out).ranks(1),
        Scenario::new(unusable_addresses_are_errors_that_name_them).ranks(1),
        Scenario::new(an_address_survives_bytes_and_text_and_hides_from_logs).ranks(1),
        Scenario::new(an_address_is_served_in_the_background),
        Scenario::new(simultaneous_connects_make_one_connection),
        Scenario::new(the_address_of_a_closed_context_is_an_error),
        Scenario::new(peers_with_no_link_in_common_are_told_so),
        Scenario::new(peers_past_the_limit_are_refused).ranks(1),
        Scenario::new(strangers_do_not_hold_up_a_listener),
        Scenario::new(eight_ranks_exchange_all_to_all).ranks(8),
    ];
    all.extend(on_every_way(a_process_reaches_its_own_contexts).map(|it| it.ranks(1)));
    all
}

/// Checks that a message goes each way.
#[track_caller]
pub fn greet(rank: &Rank, peer: &Endpoint) {
    let mut inbox = [usize::MAX];
    peer.sendrecv(&[rank.index], &mut inbox).unwrap();
    assert_eq!(inbox, [1 - rank.index]);
}

/// A port that is ours but refuses connections.
fn reserve_port(rank: &Rank) -> (OwnedFd, String) {
    let any: SocketAddr = rank.any_port().parse().unwrap();
    let family = if any.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket(family, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &any).unwrap();
    let bound = SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap();
    (socket, bound.to_string())
}

fn connect_and_send_need_not_wait_for_accept(rank: &Rank) {
    let context = Context::new().unwrap();
    if rank.leads() {
        let listener = context.listen(&rank.any_port()).unwrap();
        rank.tell(1, listener.local_addr());
        rank.meet();
        let peers = [listener.accept().unwrap(), listener.accept().unwrap()];
        assert_ne!(peers[0].id(), peers[1].id());
        let mut words = peers.each_ref().map(|peer| peer.recv(&mut [0u8]).unwrap().word());
        words.sort_unstable();
        assert_eq!((words, peers[0].link()), ([1, 2], RIG.link));
        rank.meet();
    } else {
        let port: String = rank.hear(0);
        let peers = [context.connect(&port).unwrap(), context.connect(&port).unwrap()];
        let sends = [0, 1].map(|index| peers[index].options().word(index as u64 + 1).send_owned([0u8]));
        rank.meet();
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
        rank.meet();
    }
}

fn connect_retries_until_the_listener_appears(rank: &Rank) {
    let context = Context::new().unwrap();
    let peer = if rank.leads() {
        let (reservation, port) = reserve_port(rank);
        rank.tell(1, &port);
        thread::sleep(4 * MOMENT);
        drop(reservation);
        context.listen(&port).unwrap().accept().unwrap()
    } else {
        context.connect(&rank.hear::<String>(0)).unwrap()
    };
    greet(rank, &peer);
}

fn connect_and_accept_time_out(rank: &Rank) {
    let context = context_with(&[("GDRT_CONNECT_TIMEOUT", "200 ms")]);
    let (_reservation, port) = reserve_port(rank);
    assert_mentions(fails_with(ErrorKind::Timeout, context.connect(&port)), &[&port, "GDRT_CONNECT_TIMEOUT"]);

    let mute = std::net::TcpListener::bind(rank.any_port()).unwrap();
    fails_with(ErrorKind::Timeout, context.connect(&mute.local_addr().unwrap().to_string()));

    fails_with(ErrorKind::Timeout, context.listen(&rank.any_port()).unwrap().accept_timeout(MOMENT));
}

fn unusable_addresses_are_errors_that_name_them(rank: &Rank) {
    let context = Context::new().unwrap();
    for text in ["", "127.0.0.1", "127.0.0.1:99999", "127.0.0.1:port"] {
        assert_mentions(fails_with(ErrorKind::InvalidArgument, context.connect(text)), &[text]);
        assert_mentions(fails_with(ErrorKind::InvalidArgument, context.listen(text)), &[text]);
    }
    let listener = context.listen(&rank.any_port()).unwrap();
    let taken = listener.local_addr().to_string();
    assert_mentions(fails_with(ErrorKind::System, context.listen(&taken)), &[&taken]);
}

fn an_address_survives_bytes_and_text_and_hides_from_logs(_: &Rank) {
    let context = Context::new().unwrap();
    let address = context.address().unwrap();
    let (bytes, hex) = (address.as_bytes().to_vec(), address.to_hex());
    assert_eq!(bytes.len(), Address::LEN);
    assert_eq!(Address::from_bytes(&bytes).unwrap().to_hex(), hex);
    assert_eq!(Address::from_hex(&hex).unwrap().as_bytes().to_vec(), bytes);
    assert_eq!(context.address().unwrap().to_hex(), hex);
    assert!(format!("{address:?}").len() < hex.len(), "{address:?} shows the whole address");

    for wrong in [&[][..], &bytes[1..], &[bytes.clone(), vec![0]].concat(), &[0; Address::LEN]] {
        fails_with(ErrorKind::InvalidArgument, Address::from_bytes(wrong));
    }
    for wrong in ["", &hex[1..], &"z".repeat(hex.len()), &"é".repeat(hex.len() / 2)] {
        fails_with(ErrorKind::InvalidArgument, Address::from_hex(wrong));
    }
}

fn an_address_is_served_in_the_background(rank: &Rank) {
    let context = Context::new().unwrap();
    let address = Address::from_hex(&rank.swap(context.address().unwrap().to_hex())).unwrap();
    if rank.leads() {
        // The handle is dropped at once, which leaves this kind of connection open.
        context.connect_to(&address).unwrap().send(&[7u8]).unwrap();
        rank.meet();
        greet(rank, &context.connect_to(&address).unwrap());
    } else {
        rank.meet();
        let sender = context.any_source().recv(&mut [0u8]).unwrap().peer();
        assert_eq!(context.connect_to(&address).unwrap().id(), sender);
        greet(rank, &context.endpoint(sender).unwrap());
    }
    rank.meet();
}

fn simultaneous_connects_make_one_connection(rank: &Rank) {
    for _ in 0..RIG.scaled(30, 4) {
        let context = Context::new().unwrap();
        let address = Address::from_hex(&rank.swap(context.address().unwrap().to_hex())).unwrap();
        let peers = thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(|| context.connect_to(&address).unwrap())).map(|it| it.join().unwrap())
        });
        for (word, peer) in (0..).zip(&peers) {
            assert_eq!(peer.id(), peers[0].id());
            peer.options().word(word).send(&[0u8]).unwrap();
        }
        for word in 0..3 {
            let got = context.any_source().recv(&mut [0u8]).unwrap();
            assert_eq!((got.peer(), got.word()), (peers[0].id(), word));
        }
        rank.meet();
    }
}

fn the_address_of_a_closed_context_is_an_error(rank: &Rank) {
    let context = context_with(&[("GDRT_CONNECT_TIMEOUT", "200 ms")]);
    let address = Address::from_hex(&rank.swap(context.address().unwrap().to_hex())).unwrap();
    if rank.leads() {
        context.close().unwrap();
    }
    rank.meet();
    let kind = context.connect_to(&address).unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::Closed | ErrorKind::PeerLost | ErrorKind::Timeout), "{kind:?}");
    rank.meet();
}

fn peers_with_no_link_in_common_are_told_so(rank: &Rank) {
    if rank.leads() {
        let listener = Context::new().unwrap().listen(&rank.any_port()).unwrap();
        rank.tell(1, listener.local_addr());
        rank.meet();
        fails_with(ErrorKind::Timeout, listener.accept_timeout(MOMENT));
    } else {
        let others = Link::ALL.iter().copied().filter(|link| *link != RIG.link);
        let context = Context::builder().links(others).build().unwrap();
        assert_mentions(fails_with(ErrorKind::NoPath, context.connect(&rank.hear::<String>(0))), &["GDRT_LINKS"]);
        rank.meet();
    }
}

fn peers_past_the_limit_are_refused(_: &Rank) {
    let context = context_with(&[("GDRT_MAX_PEERS", "2")]);
    let others = [(); 3].map(|()| Context::new().unwrap());
    let [first, second, third] = others.each_ref().map(|other| context.connect_to(&other.address().unwrap()));
    assert_mentions(fails_with(ErrorKind::Limit, third), &["GDRT_MAX_PEERS"]);
    for (peer, other) in [first, second].into_iter().zip(&others) {
        peer.unwrap().options().word(5).send(&[0u8]).unwrap();
        assert_eq!(other.any_source().recv(&mut [0u8]).unwrap().word(), 5);
    }
}

fn strangers_do_not_hold_up_a_listener(rank: &Rank) {
    let context = Context::new().unwrap();
    if rank.leads() {
        let listener = context.listen(&rank.any_port()).unwrap();
        rank.tell(1, listener.local_addr());
        greet(rank, &listener.accept().unwrap());
        fails_with(ErrorKind::Timeout, listener.accept_timeout(MOMENT));
    } else {
        let port: String = rank.hear(0);
        let noises = [vec![], vec![0], b"GET / HTTP/1.1\r\n\r\n".to_vec(), vec![0xFF; 4096], pattern::bytes(1, 60_000)];
        let make_noise = |noise: &Vec<u8>| {
            let mut stranger = TcpStream::connect(&port).unwrap();
            // The listener may hang up at any point.
            let _ = stranger.write_all(noise);
            stranger
        };
        noises.iter().map(make_noise).for_each(drop);
        let _lingering: Vec<_> = noises.iter().map(make_noise).collect();
        greet(rank, &context.connect(&port).unwrap());
    }
    rank.meet();
}

fn eight_ranks_exchange_all_to_all(rank: &Rank) {
    let context = Context::new().unwrap();
    let peers = connect_all(rank, &context);
    for len in [SMALL, 100_000] {
        let contents = |from: usize, to: usize| pattern::bytes((from * rank.count() + to) as u64, len);
        let send = |(to, peer): (usize, &Endpoint)| peer.options().send_owned(contents(rank.index, to));
        let sends: Vec<_> = peers.iter().enumerate().map(send).collect();
        for (from, peer) in peers.iter().enumerate() {
            let mut inbox = vec![0u8; len];
            peer.recv(&mut inbox).unwrap();
            assert!(inbox == contents(from, rank.index), "from rank {from}");
        }
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
    }
    rank.barrier();
}

fn a_process_reaches_its_own_contexts(rank: &Rank, way: Way) {
    let (context, neighbour) = (context_with(way.settings), context_with(way.settings));
    let facts = Facts::new(way.settings);
    let mut receivers = vec![("another context", &neighbour, facts.clone())];
    if way.settings != GDR_ONLY {
        receivers.push(("itself", &context, facts.looped()));
    }
    for (name, receiver, facts) in receivers {
        let to = context.connect_to(&receiver.address().unwrap()).unwrap();
        let from = receiver.connect_to(&context.address().unwrap()).unwrap();
        let source = Block::new(rank, &context, way.source, large());
        let target = Block::new(rank, receiver, way.target, large() + MARGIN);
        for (seed, len) in (0..).zip([0, 1, SMALL, large()]) {
            rank.case(format_args!("{len} bytes to {name}"), || {
                source.fill(seed, 0..len);
                target.clear(0..target.len());
                let send = to.options().send_owned(source.part(0..len));
                let got = finish(from.options().recv_owned(target.part(1..target.len()))).unwrap();
                finish(send).unwrap();
                facts.route(&facts, way.source, way.target, len).unwrap().check(&got);
                target.check(seed, 1..1 + len);
                target.check_untouched(1 + len..target.len());
            });
        }
    }
}
