// What a Rhizo script sees. See scripts.md.

interface Failure {
  code: string;
  message: string;
  cause?: Failure;
  may_have_run?: boolean;
}

interface Delegation {
  to: string;
  input?: unknown;
  timeout_ms?: number;
}

interface TaskReport {
  task: string;
  from: string;
  outcome: "completed" | "failed" | "cancelled" | "undeliverable";
  result: any;
  error: Failure | null;
  usage: { input_tokens: number; output_tokens: number; cost_usd: number | null };
}

declare const task: { id: string; from: string; input: unknown; kind: "task" | "note" };

declare const mesh: {
  delegate(input: Delegation): Promise<any>;
  start(input: Delegation): Promise<{ task: string }>;
  wait(input: { task: string }): Promise<TaskReport>;
  cancel(input: { task: string }): Promise<object>;
  send(input: { to: string; text: string }): Promise<object>;
  members(): Promise<{ name: string; description: string }[]>;
  spawn(input: { name: string; template: string; request_id?: string }): Promise<{ name: string }>;
};

declare const files: {
  read(input: {
    path: string;
    offset?: number;
    limit?: number;
  }): Promise<{ text: string; size: number; truncated?: true; next_offset?: number; lossy?: true }>;
  write(input: { path: string; text: string }): Promise<object>;
  edit(input: { path: string; old: string; new: string }): Promise<object>;
  list(input?: { path?: string }): Promise<{
    entries: { name: string; kind: "file" | "folder" | "symlink" | "other"; size: number }[];
    truncated?: true;
  }>;
  glob(input: { pattern: string; after?: string }): Promise<{ paths: string[]; truncated?: true }>;
  grep(input: { pattern: string; path?: string }): Promise<{
    matches: { path: string; line: number; text: string; truncated?: true }[];
    truncated?: true;
  }>;
};

declare const console: Record<"log" | "info" | "warn" | "error" | "debug", (...values: unknown[]) => void>;
declare function sleep(ms: number): Promise<void>;
declare function setTimeout(callback: () => void, ms?: number): number;
declare function setInterval(callback: () => void, ms?: number): number;
declare function clearTimeout(id: number): void;
declare function clearInterval(id: number): void;
declare function structuredClone<T>(value: T): T;
declare class TextEncoder {
  encode(text?: string): Uint8Array;
}
declare class TextDecoder {
  decode(bytes?: ArrayBuffer | ArrayBufferView): string;
}
