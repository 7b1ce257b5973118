// What a Rhizo script sees. `rhizo tools types` writes this file.

interface Failure {
  code: string;
  message: string;
  cause?: Failure;
  may_have_run?: boolean;
}

declare const task: { id: string; from: string; input: unknown; kind: "task" | "note" };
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
