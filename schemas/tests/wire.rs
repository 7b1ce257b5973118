//! The wire format. If a golden value here has to change, stored mail and older nodes will break.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use rhizo_schemas::*;

fn key(seed: u8) -> SecretKey {
    SecretKey::from_seed([seed; 32])
}

fn member(seed: u8) -> Identity {
    Identity { node: key(2).public(), key: key(seed).public() }
}

fn envelope() -> Envelope {
    let share = Share { depth: 4, tasks: 1000, notes: 7, agents: 8, requests: 9, tokens: 5_000_000, nano_usd: Some(1) };
    Envelope {
        mesh: key(1).public(),
        id: MailId::from_bytes([0x11; 16]),
        sender: member(3),
        recipient: member(4).into(),
        reply_to: Some(Address { member: member(3), session: Some(SessionId::from_bytes([0x22; 16])) }),
        kind: Kind::Task,
        task: TaskId::from_bytes([0x33; 16]),
        chain: vec![Link { task: TaskId::from_bytes([0x44; 16]), agent: Name::local(), note: false }],
        expires: 1_800_000_000_000.into(),
        budget: Budget::Share(share),
        options: "{}".into(),
        body: "\"é\"".into(),
    }
}

fn ticket() -> Ticket {
    Ticket {
        mesh: key(1).public(),
        node: key(2).public(),
        addresses: vec!["h:1".into()],
        expires: 5.into(),
        seed: [9; 32],
    }
}

fn samples() -> Vec<(&'static str, Vec<u8>)> {
    let signed = |envelope: &Envelope| Item::Mail(Signed::new(envelope, &key(3))).encode();
    let spend = Spend { requests: 1, input_tokens: 2, output_tokens: 3, nano_usd: 4, unpriced: true, estimated: false };
    let bare = Envelope { reply_to: None, chain: Vec::new(), budget: Budget::None, ..envelope() };
    let (mesh, node) = (key(1).public(), key(2).public());
    let roster = Roster {
        mesh,
        epoch: 300,
        nodes: vec![RosterNode { id: node, name: Name::local(), addresses: vec!["h:1".into()] }],
    };
    let (name, description) = (Name::operator(), "d".into());
    let record = MemberRecord { mesh, member: member(3), version: 2, name, description, remote: true, removed: false };
    let verdicts = [Verdict::Accepted, Verdict::Refused(Refusal::BadSignature), Verdict::Refused(Refusal::TooMany)];
    let ack = Ack { mesh, node, verdicts: verdicts.map(|verdict| (Digest::from_bytes([5; 32]), verdict)).into() };
    vec![
        ("task", signed(&envelope())),
        (
            "reply",
            signed(&Envelope {
                kind: Kind::Reply(Outcome::Undeliverable),
                budget: Budget::Settled(spend),
                ..bare.clone()
            }),
        ),
        ("cancel", signed(&Envelope { kind: Kind::Cancel, ..bare })),
        ("roster", Frame::Items { from: node, items: vec![Item::Roster(Signed::new(&roster, &key(1)))] }.encode()),
        ("member", Item::Member(Signed::new(&record, &key(2))).encode()),
        ("ack", Frame::Ack(Signed::new(&ack, &key(2))).encode()),
        ("join", Greeting::Join(ticket().enrol(roster.nodes[0].clone())).encode()),
        ("hello", Greeting::Hello { roster: Signed::new(&roster, &key(1)), addresses: Vec::new() }.encode()),
        ("refused", Greeting::Refused(Refusal::NameTaken, None).encode()),
        ("ticket", ticket().to_string().into()),
        ("derived-key", key(2).derive(b"salt").public().as_bytes().to_vec()),
    ]
}

#[test]
fn the_bytes_and_signatures_are_the_golden_ones() {
    let encoded: String = samples().iter().map(|(name, bytes)| format!("{name} {}\n", hex::encode(bytes))).collect();
    assert_eq!(encoded, include_str!("wire.golden"));
}

#[test]
fn any_changed_byte_is_refused() {
    let (signed, mesh) = (Signed::new(&envelope(), &key(3)), key(1).public());
    assert_eq!(*signed.clone().verify(mesh).unwrap(), envelope());
    for at in 0..signed.bytes.len() {
        let mut changed = signed.clone();
        changed.bytes[at] ^= 1;
        assert!(changed.verify(mesh).is_err(), "byte {at}");
    }
}

#[test]
fn a_signature_counts_only_with_its_domain_tag() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Twin(Envelope);

    impl Signable for Twin {
        const DOMAIN: &'static [u8] = b"another\0";

        fn mesh(&self) -> MeshId {
            self.0.mesh
        }

        fn signer(&self) -> PublicKey {
            self.0.sender.key
        }
    }

    let twin = Signed::new(&Twin(envelope()), &key(3));
    let posing = Signed::<Envelope>::from_parts(twin.bytes, twin.signature);
    assert_eq!(posing.claim(), Ok(envelope()));
    assert_eq!(posing.verify(key(1).public()).unwrap_err(), Refusal::BadSignature);
}

#[test]
fn trailing_bytes_a_newer_format_and_a_huge_length_are_refused() {
    let claim = |bytes: Vec<u8>| Signed::<Envelope>::from_parts(bytes, [0; 64]).claim().unwrap_err();
    let bytes = Signed::new(&envelope(), &key(3)).bytes;
    assert_eq!(claim([&bytes[..], &[0]].concat()), Refusal::Malformed);
    assert_eq!(claim([&[2], &bytes[1..]].concat()), Refusal::UnknownFormat);
    assert_eq!(claim(vec![1; MAX_MAIL_BYTES + 1]), Refusal::TooLarge);
    assert_eq!(Frame::decode(&[1, 1, 253, 255, 255, 255, 255, 255, 255, 255, 127]), Err(Refusal::Malformed));
}

#[test]
fn a_verifier_that_knows_a_record_still_refuses_its_bytes_or_its_signature_alone() {
    let (verifier, good) = (Verifier::new(key(1).public()), Signed::new(&envelope(), &key(3)));
    let other = Signed::new(&Envelope { mesh: key(2).public(), ..envelope() }, &key(3));
    for _ in 0..2 {
        assert_eq!(*verifier.verify(good.clone()).unwrap(), envelope());
        assert_eq!(verifier.verify(other.clone()).unwrap_err(), Refusal::WrongMesh);
        for (bytes, signature) in [(&good.bytes, other.signature), (&other.bytes, good.signature)] {
            let mixed = Signed::<Envelope>::from_parts(bytes.clone(), signature);
            assert_eq!(verifier.verify(mixed).unwrap_err(), Refusal::BadSignature);
        }
    }
}

#[test]
fn only_the_key_that_a_record_names_makes_it_verified() {
    let mail = Envelope { sender: member(3), ..envelope() };
    let signed = Verified::sign(mail.clone(), &key(3)).unwrap().signed().clone();
    assert!(signed.verify(mail.mesh).is_ok());
    assert_eq!(Verified::sign(mail, &key(4)).unwrap_err(), Refusal::BadSignature);
}

#[test]
fn a_simulations_stand_in_signature_counts_only_on_its_thread_and_only_while_it_runs() {
    let keys = StandInKeys::on_this_thread();
    let mail = envelope();
    let mesh = mail.mesh;
    let signer = (0..=9).map(key).find(|key| key.public() == mail.sender.key).unwrap();
    let signed = Signed::new(&mail, &signer);
    assert!(signed.clone().verify(mesh).is_ok() && Signed::new(&mail, &key(99)).verify(mesh).is_err());
    let elsewhere = signed.clone();
    assert!(std::thread::spawn(move || elsewhere.verify(mesh).is_err()).join().unwrap());
    drop(keys);
    assert_eq!(signed.verify(mesh).unwrap_err(), Refusal::BadSignature);
}

#[test]
fn a_secret_key_does_not_show_in_debug_output() {
    assert_eq!(format!("{:?}", key(7)), format!("SecretKey(for {})", key(7).public()));
}

#[test]
fn a_ticket_survives_line_breaks_and_hides_its_secret_and_a_key_signs_no_record_for_tls() {
    let text = ticket().to_string();
    assert_eq!(format!(" {}\r\n{}\n", &text[..70], &text[70..]).parse(), Ok(ticket()));
    assert!(text[..text.len() - 1].parse::<Ticket>().is_err() && !format!("{:?}", ticket()).contains("9, 9"));
    assert_eq!(key(2).sign_handshake(b"rhizo member\0"), None);
}

/// Notes the largest allocation of each thread.
struct Watchful;

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it hands each call to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watchful {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promises are those that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watchful = Watchful;

/// Gives the bytes to every decoder, and returns the largest allocation that this took.
fn decode_everyhow(bytes: &[u8]) -> usize {
    LARGEST.set(0);
    let _ = (
        Frame::decode(bytes),
        Item::decode(bytes),
        Greeting::decode(bytes),
        String::from_utf8_lossy(bytes).parse::<Ticket>(),
    );
    let _ = Signed::<Envelope>::from_parts(bytes.into(), [0; 64]).claim();
    let _ = (
        Signed::<Roster>::from_parts(bytes.into(), [0; 64]).claim(),
        Signed::<Enrolment>::from_parts(bytes.into(), [0; 64]).claim(),
    );
    LARGEST.get()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn arbitrary_bytes_take_bounded_memory(start in 0u8..4, bytes in vec(prop_oneof![any::<u8>(), 251u8..=255], 0..300)) {
        prop_assert!(decode_everyhow(&[&[1, start][..], &bytes].concat()) <= 2 * MAX_FRAME_BYTES);
    }

    #[test]
    fn a_length_that_is_forged_anywhere_takes_bounded_memory(at in any::<prop::sample::Index>(), length in any::<u32>(), shift in 0..16u32) {
        let inner = Signed::new(&envelope(), &key(3)).bytes;
        for mut bytes in samples().into_iter().map(|sample| sample.1).chain([inner]) {
            let at = at.index(bytes.len());
            bytes.splice(at..=at, [252].into_iter().chain((length >> shift).to_le_bytes()));
            prop_assert!(decode_everyhow(&bytes) <= 2 * MAX_FRAME_BYTES);
        }
    }

    #[test]
    fn a_mutated_ticket_is_refused_or_unchanged(at in any::<prop::sample::Index>(), byte in 0u8..128) {
        let mut text = ticket().to_string().into_bytes();
        *at.get_mut(&mut text) = byte;
        prop_assert!(String::from_utf8_lossy(&text).parse::<Ticket>().ok().is_none_or(|read| read == ticket()));
    }

    #[test]
    fn a_mutated_item_is_refused_or_unchanged(changes in vec((any::<prop::sample::Index>(), any::<u8>()), 1..6)) {
        let original = samples().remove(0).1;
        let mut bytes = original.clone();
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(Item::Mail(mail)) = Item::decode(&bytes) {
            prop_assert!(mail.verify(key(1).public()).is_err() || bytes == original);
        }
    }
}
